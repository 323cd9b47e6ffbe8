// Searching the timeline: by words, and by the line, layer or name that a link asked for.

import { bisect, el, fill } from "./dom.js";
import { moduleName, place, shortName } from "./names.js";
import { remember, state } from "./state.js";
import { count, plural } from "./units.js";
import { button, searchBox } from "./widgets.js";

const NO_FILTER = { name: null, kind: null, file: null, line: null, model: null, module: null };

function filterName({ name, kind, file, line, model, module }) {
  const parts = [
    name && shortName(name),
    kind,
    place(file, line),
    model && moduleName(model, module ?? ""),
  ];
  return parts.filter(Boolean).join(" · ");
}

/** Keeps `scene.matches`. `on` has `change` and `goTo`. */
export function finder(scene, on) {
  const tally = el("span", { role: "status" });
  const stepper = el(
    "span.buttons",
    button("‹", "Previous match", () => next(-1)),
    button("›", "Next match", () => next(1)),
  );

  function tell() {
    const { matches } = scene;
    const position = (matches?.indexOf(scene.selected) ?? -1) + 1;
    fill(
      tally,
      matches && `${position ? `${count(position)} of ` : ""}${plural(matches.length, "span")}`,
    );
    stepper.style.display = matches?.length ? "" : "none";
  }

  function search(changes) {
    remember(changes);
    const isSought = state().q?.trim() || filterName(state());
    scene.matches = isSought ? scene.boxes.matching(state()) : null;
    scene.matchLanes = scene.matches && scene.boxes.lanesOf(scene.matches);
    tell();
    on.change();
  }

  function next(direction) {
    const { matches, boxes } = scene;
    if (!matches?.length) return;
    const position = matches.indexOf(scene.selected);
    const isInView = (index) => boxes.start_ns[matches[index]] >= scene.from;
    const firstInView = bisect(0, matches.length, isInView);
    const following = position < 0 ? firstInView - (direction < 0) : position + direction;
    on.goTo(matches.at(following % matches.length));
  }

  const input = searchBox("Search spans, modules, lines", state().q, (q) => search({ q }));
  input.addEventListener("keydown", (event) => {
    if (event.key === "Enter") next(event.shiftKey ? -1 : 1);
  });
  const filter = filterName(state());
  const chip = button([el("span", filter), "✕"], `Stop showing only ${filter}`, () => {
    chip.remove();
    search(NO_FILTER);
  });
  chip.className = "chip";
  search({});
  return { nodes: [input, filter && chip, el("span.dim.found", tally, stepper)], tell, next };
}
