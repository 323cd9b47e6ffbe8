// Moving through a scene with the mouse, a trackpad, fingers, and Perfetto's W, A, S and D.

import { MAP_HEIGHT } from "./scene.js";

const DRAG_PIXELS = 4;
// What each key does in one millisecond: the logarithm of a zoom, and pixels to the right.
const HELD_KEYS = { KeyW: [-0.004, 0], KeyS: [0.004, 0], KeyA: [0, -0.9], KeyD: [0, 0.9] };
const TAP_MS = 40;

/** `on` has `moved`, `hover` and `click`. Returns the handler for keys. */
export function steer(canvas, scroller, scene, on) {
  const pointers = new Map();
  const held = new Set();
  let [pressed, isDragging, mouseX, frame] = [null, false, undefined, null];

  function dragOnMap(event) {
    const times = [pressed.offsetX, event.offsetX].map((x) => scene.mapTimeAt(x));
    scene.show(Math.min(...times), Math.max(...times));
  }

  function drag(event) {
    const last = pointers.get(event.pointerId);
    const other = [...pointers.values()].find((one) => one !== last);
    pointers.set(event.pointerId, event);
    const travel = Math.hypot(event.clientX - pressed.clientX, event.clientY - pressed.clientY);
    isDragging ||= travel > DRAG_PIXELS;
    if (!isDragging) return pointers.set(event.pointerId, last);
    if (other) {
      const spread = (one) => Math.max(Math.abs(one.clientX - other.clientX), 20);
      scene.zoom(spread(last) / spread(event), other.clientX - canvas.getBoundingClientRect().left);
    } else if (pressed.offsetY < MAP_HEIGHT) {
      dragOnMap(event);
    } else {
      scene.pan(last.clientX - event.clientX);
      scroller.scrollTop += last.clientY - event.clientY;
    }
    on.moved();
  }

  function release(event) {
    if (!pointers.delete(event.pointerId) || isDragging || event.type === "pointercancel") return;
    if (event.offsetY >= MAP_HEIGHT) return on.click(event);
    const ns = scene.mapTimeAt(event.offsetX);
    scene.pan((ns - (scene.from + scene.to) / 2) * scene.scale);
    on.moved();
  }

  function wheel(event) {
    const unit = event.deltaMode ? 16 : 1;
    const [across, down] = [event.deltaX * unit, event.deltaY * unit];
    // A trackpad's pinch arrives as small turns of the wheel with Ctrl.
    if (event.ctrlKey || event.metaKey) {
      scene.zoom(Math.exp(Math.sign(down) * Math.min(Math.abs(down) / 100, 0.4)), event.offsetX);
    } else if (event.shiftKey || Math.abs(across) > Math.abs(down)) {
      scene.pan(across || down);
    } else {
      return;
    }
    event.preventDefault();
    on.moved();
  }

  function advance(milliseconds) {
    for (const code of held) {
      const [zoom, pan] = HELD_KEYS[code];
      scene.zoom(Math.exp(zoom * milliseconds), mouseX);
      scene.pan(pan * milliseconds);
    }
    on.moved();
  }

  function glide(last) {
    frame = requestAnimationFrame((now) => {
      frame = null;
      if (!held.size || !canvas.isConnected) return;
      advance(Math.min(now - (last ?? now), 50));
      glide(now);
    });
  }

  canvas.addEventListener("pointerdown", (event) => {
    if (event.button) return;
    canvas.setPointerCapture(event.pointerId);
    pointers.set(event.pointerId, event);
    const { clientX, clientY, offsetX, offsetY } = event;
    [pressed, isDragging] = [{ clientX, clientY, offsetX, offsetY }, pointers.size > 1];
  });
  canvas.addEventListener("pointermove", (event) => {
    mouseX = Math.max(event.offsetX, scene.gutter);
    if (pointers.has(event.pointerId)) drag(event);
    else on.hover(event);
  });
  canvas.addEventListener("pointerleave", () => {
    mouseX = undefined;
  });
  canvas.addEventListener("pointerup", release);
  canvas.addEventListener("pointercancel", release);
  canvas.addEventListener("wheel", wheel, { passive: false });

  // By position and not by letter, so that the keys lie together on any layout.
  return (event) => {
    if (!(event.code in HELD_KEYS)) return false;
    if (held.has(event.code)) return true;
    held.add(event.code);
    const lifted = new AbortController();
    const lift = ({ type, code }) => {
      if (type === "keyup" && code !== event.code) return;
      held.delete(event.code);
      lifted.abort();
    };
    for (const type of ["keyup", "blur"]) addEventListener(type, lift, { signal: lifted.signal });
    advance(TAP_MS);
    if (frame == null) glide();
    return true;
  };
}
