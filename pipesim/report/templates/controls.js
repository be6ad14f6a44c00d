// The state of the explorer, and the mouse, touch and keys that change it.

const element = (id) => document.getElementById(id);
const [timeline, memory, tooltip] = ["timeline", "memory", "tooltip"].map(element);
const tabs = [...document.querySelectorAll(".tabs button")];
const steps = [];
const view = { step: null, from: 0, to: 1, rank: 0, microbatch: null, critical: true };
const LEAST_TICKS = 2000;
let frame = 0;

function redraw() {
  frame ||= requestAnimationFrame(() => {
    frame = 0;
    const isDense = drawTimeline(timeline, view);
    drawMemory(memory, view);
    const [from, to] = [view.from, view.to].map((tick) => showSeconds(tick * view.step.tickSeconds, 5));
    const shares = " Passes are too thin to see here, so a row shows the share of time spent on each kind.";
    element("window").value = `Showing ${from} to ${to}.${isDense ? shares : ""}`;
  });
}

async function choose(chosen) {
  const step = await (steps[chosen] ??= unpack(document.querySelectorAll("script.step")[chosen].textContent));
  tabs.forEach((tab, place) => tab.setAttribute("aria-pressed", place === chosen));
  for (const part of document.querySelectorAll("[data-schedule]")) {
    part.hidden = Number(part.dataset.schedule) !== chosen;
  }
  Object.assign(view, { step, from: 0, to: step.ticks, rank: step.fullestRank, microbatch: null });
  redraw();
}

// Scale the window by `factor` around the point `anchor` of the way across, and then shift it by
// `shift` of its width.
function move(factor, anchor = 0.5, shift = 0) {
  const before = view.to - view.from;
  const span = Math.max(LEAST_TICKS, Math.min(view.step.ticks, before * factor));
  const from = view.from + anchor * (before - span) + shift * span;
  view.from = Math.max(0, Math.min(view.step.ticks - span, from));
  view.to = view.from + span;
  leave();
  redraw();
}

function across(clientX) {
  const box = timeline.getBoundingClientRect();
  return (clientX - box.left - GUTTER) / (box.width - GUTTER);
}

function follow(rank, microbatch) {
  if (rank !== view.rank || microbatch !== view.microbatch) redraw();
  Object.assign(view, { rank, microbatch });
}

function leave() {
  tooltip.hidden = true;
  follow(view.step.fullestRank, null);
}

function point(event) {
  const { step, from, to } = view;
  if (across(event.clientX) < 0) return leave();
  const tick = from + across(event.clientX) * (to - from);
  let text = "";
  if (event.target === timeline) {
    const down = Math.max(0, event.offsetY - 2) / rowHeight(step);
    const rank = Math.floor(down);
    if (rank >= step.ranks) return leave();
    const track = Math.max(0, step.tracks.findLastIndex(([top]) => top <= down - rank));
    const block = blockAt(step, rank, track, tick, (2 * (to - from)) / timeline.clientWidth);
    const hasMicrobatch = block !== null && step.hasMicrobatch[step.kind[block]];
    follow(rank, hasMicrobatch ? step.microbatch[block] : null);
    if (block !== null) text = describe(step, block);
  }
  const moment = `rank ${view.rank} at ${showSeconds(tick * step.tickSeconds)}`;
  showTooltip(text || `${moment}\nholds ${showMemory(step, memoryAt(step, view.rank, tick))}`, event);
}

function showTooltip(text, { clientX, clientY }) {
  [tooltip.textContent, tooltip.hidden] = [text, false];
  const { width, height } = tooltip.getBoundingClientRect();
  const room = document.documentElement.clientWidth;
  tooltip.style.left = `${Math.max(4, Math.min(clientX + 14, room - width - 4))}px`;
  tooltip.style.top = `${clientY > height + 20 ? clientY - height - 14 : clientY + 20}px`;
}

const held = new Map(); // where across each finger, or the pressed mouse, is

function drag(event) {
  const [before, now] = [held.get(event.pointerId), across(event.clientX)];
  held.set(event.pointerId, now);
  const other = [...held].find(([id]) => id !== event.pointerId)?.[1];
  if (other === undefined) move(1, 0, before - now);
  else if (Math.abs(now - other) > 0.03) move(Math.abs((before - other) / (now - other)), other);
}

function wheel(event) {
  const lines = event.deltaMode ? 16 : 1;
  const isSideways = Math.abs(event.deltaX) > Math.abs(event.deltaY);
  if (!isSideways && event.deltaY > 0 && view.to - view.from >= view.step.ticks) return; // scroll on
  event.preventDefault();
  if (isSideways) move(1, 0, (event.deltaX * lines) / timeline.clientWidth);
  else move(Math.exp(event.deltaY * lines * (event.ctrlKey ? 0.01 : 0.003)), across(event.clientX));
}

const KEYS = {
  "+": () => move(0.5),
  "=": () => move(0.5),
  "-": () => move(2),
  0: () => move(Infinity),
  ArrowLeft: () => move(1, 0, -0.2),
  ArrowRight: () => move(1, 0, 0.2),
};

await choose(tabs.findIndex((tab) => tab.getAttribute("aria-pressed") === "true"));
tabs.forEach((tab, place) => (tab.onclick = () => choose(place)));
element("zoom-in").onclick = KEYS["+"];
element("zoom-out").onclick = KEYS["-"];
element("zoom-reset").onclick = KEYS[0];
element("critical").onchange = (event) => {
  view.critical = event.target.checked;
  redraw();
};
timeline.onkeydown = (event) => {
  if (!KEYS[event.key] || event.ctrlKey || event.metaKey || event.altKey) return;
  event.preventDefault();
  KEYS[event.key]();
};
for (const canvas of [timeline, memory]) {
  canvas.addEventListener("wheel", wheel, { passive: false });
  canvas.onpointerdown = (event) => {
    canvas.setPointerCapture(event.pointerId);
    held.set(event.pointerId, across(event.clientX));
    point(event);
  };
  canvas.onpointermove = (event) => (held.has(event.pointerId) ? drag(event) : point(event));
  canvas.onpointerup = canvas.onpointercancel = (event) => held.delete(event.pointerId);
  canvas.onpointerleave = (event) => event.pointerType === "mouse" && leave();
}
addEventListener("scroll", leave, { passive: true });
addEventListener("resize", redraw);
