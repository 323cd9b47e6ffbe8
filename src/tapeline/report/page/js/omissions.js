// What a timeline leaves out to stay small, and how to get it.

import { count, duration, plural } from "./units.js";
import { note, prose } from "./widgets.js";

export function whatIsLeftOut(data) {
  const { tracks, whole_ns } = data.timeline;
  const step = data.typical_step?.step;
  const whole = data.chosen_steps ? `steps ${data.chosen_steps}` : whole_ns && `step ${step}`;
  const remedy =
    step == null
      ? `\`tapeline export ${data.name} -o part.pftrace --time 1s:2s\` has every span of a stretch.`
      : `\`tapeline report ${data.name} --steps ${step + 1}:${step + 3}\` shows every span of chosen steps.`;
  const sentences = [
    tracks.merged &&
      `Less detail: ${count(tracks.merged)} of ${plural(data.summary.spans, "span")}, each under ` +
        `${duration(tracks.merged_below_ns)}, are merged${whole ? ` outside ${whole}` : ""}. ` +
        `All totals are exact. ${remedy}`,
    data.mark_count > data.marks.length &&
      `${count(data.marks.length)} of ${count(data.mark_count)} marks are shown.`,
    data.counter_count > data.counters.length &&
      `${data.counters.length} of ${count(data.counter_count)} counters are shown.`,
    data.counters.some((counter) => counter.is_thinned) &&
      "Long counters keep their highs and lows.",
  ].filter(Boolean);
  return sentences.length && note(prose(sentences.join(" ")));
}
