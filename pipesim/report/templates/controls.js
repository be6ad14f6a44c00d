// The state of the explorer, and the mouse, touch and keys that change it.

const element = (id) => document.getElementById(id);
const view = { step: null, label: null, from: 0, to: 1, rank: 0, microbatch: null, block: null, critical: true };
const LEAST_TICKS = 2000;
const LEAST_DRAG_PIXELS = 6; // a finger that taps moves a little
let timeline, memory, tooltip, tabs, steps;
let frame = 0;

function redraw() {
  frame ||= requestAnimationFrame(() => {
    frame = 0;
    if (!view.step || !timeline.isConnected) return;
    const isDense = drawTimeline(timeline, view);
    drawMemory(memory, view);
    const [from, to] = [view.from, view.to].map((tick) => showSeconds(tick * view.step.tickSeconds, 5));
    const shares = " Passes are too thin to see here, so a row shows the share of time spent on each kind.";
    element("window").value = `Showing ${from} to ${to}.${isDense ? shares : ""}`;
    if (view.block !== null) showTooltip(describe(view.step, view.block), placeOf(view.block));
  });
}

// A zoomed window keeps its seconds, so that schedules can be compared at the same moment.
async function choose(chosen) {
  const [mine, tab] = [steps, tabs[chosen]];
  view.label = tab.textContent;
  const step = await (steps[chosen] ??= unpack(document.querySelectorAll("script.step")[chosen].textContent));
  if (mine !== steps || view.label !== tab.textContent) return; // something newer was chosen meanwhile
  tabs.forEach((other) => other.setAttribute("aria-pressed", other === tab));
  for (const part of document.querySelectorAll("[data-schedule]")) {
    part.hidden = Number(part.dataset.schedule) !== chosen;
  }
  const isZoomed = view.step && view.to - view.from < view.step.ticks;
  const scale = isZoomed && view.step.tickSeconds / step.tickSeconds;
  const [from, to] = isZoomed ? [view.from * scale, view.to * scale] : [0, step.ticks];
  Object.assign(view, { step, from, to });
  move(1);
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

const shownRowHeight = () => (timeline.clientHeight - AXIS) / view.step.ranks;
const shareAcross = (block) => (middleOf(view.step, block) - view.from) / (view.to - view.from);

function placeOf(block) {
  const box = timeline.getBoundingClientRect();
  const clientX = box.left + GUTTER + shareAcross(block) * (box.width - GUTTER);
  return { clientX, clientY: box.top + rankOf(view.step, block) * shownRowHeight() + 6 };
}

function follow(rank, microbatch, block = null) {
  if (rank !== view.rank || microbatch !== view.microbatch || block !== view.block) redraw();
  Object.assign(view, { rank, microbatch, block });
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
    const down = Math.max(0, event.offsetY - 2) / shownRowHeight();
    const rank = Math.floor(down);
    if (rank >= step.ranks) return leave();
    const track = Math.max(0, step.tracks.findLastIndex(([top]) => top <= down - rank));
    const block = blockAt(step, rank, track, tick, (2 * (to - from)) / timeline.clientWidth);
    follow(rank, microbatchOf(step, block));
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
let pressedX = null; // until the press has become a drag

function drag(event) {
  if (pressedX !== null && Math.abs(event.clientX - pressedX) < LEAST_DRAG_PIXELS) return;
  pressedX = null;
  const [before, now] = [held.get(event.pointerId), across(event.clientX)];
  held.set(event.pointerId, now);
  const other = [...held].find(([id]) => id !== event.pointerId)?.[1];
  if (other === undefined) move(1, 0, before - now);
  else if (Math.abs(now - other) > 0.03) move(Math.abs((before - other) / (now - other)), other);
}

// The plain wheel scrolls the page. A pinch on a trackpad arrives as the wheel with Ctrl.
function wheel(event) {
  const lines = event.deltaMode ? 16 : 1;
  if (event.ctrlKey || event.metaKey) move(Math.exp(event.deltaY * lines * 0.005), across(event.clientX));
  else if (Math.abs(event.deltaX) > Math.abs(event.deltaY)) move(1, 0, (event.deltaX * lines) / timeline.clientWidth);
  else return;
  event.preventDefault();
}

// Select a pass by keyboard, and bring it into the window and onto the screen.
function select(block) {
  const share = shareAcross(block);
  if (share < 0 || share > 1) move(1, 0, share - 0.5);
  follow(rankOf(view.step, block), microbatchOf(view.step, block), block);
  element("spoken").textContent = describe(view.step, block);
  const { clientY } = placeOf(block);
  if (clientY < 0 || clientY > innerHeight - 40) scrollBy(0, clientY - innerHeight / 2);
}

function walk(passes, ranks) {
  const { step, block } = view;
  if (block === null) return select(nearestPass(step, 0, view.from));
  const rank = Math.max(0, Math.min(step.ranks - 1, rankOf(step, block) + ranks));
  if (ranks) return select(nearestPass(step, rank, middleOf(step, block)));
  const [first, last] = blocksOfRow(step, rank, 0);
  select(Math.max(first, Math.min(last - 1, block + passes)));
}

function zoom(factor) {
  const { block } = view;
  move(factor, block === null ? 0.5 : shareAcross(block));
  if (block !== null) select(block);
}

const KEYS = {
  "+": () => zoom(0.5),
  "=": () => zoom(0.5),
  "-": () => zoom(2),
  0: () => zoom(Infinity),
  ArrowLeft: (event) => (event.shiftKey ? move(1, 0, -0.2) : walk(-1, 0)),
  ArrowRight: (event) => (event.shiftKey ? move(1, 0, 0.2) : walk(1, 0)),
  ArrowUp: () => walk(0, -1),
  ArrowDown: () => walk(0, 1),
  Home: () => walk(-Infinity, 0),
  End: () => walk(Infinity, 0),
  Escape: leave,
};

function showCritical() {
  view.critical = element("critical").checked;
  redraw();
}

// Take over the explorer that the document now holds. A page that replaces it calls this again.
async function explore() {
  [timeline, memory, tooltip] = ["timeline", "memory", "tooltip"].map(element);
  [tabs, steps] = [[...document.querySelectorAll("#explorer .tabs button")], []];
  if (view.step) element("critical").checked = view.critical;
  const wanted = tabs.findIndex((tab) => tab.textContent === view.label);
  await choose(wanted >= 0 ? wanted : tabs.findIndex((tab) => tab.getAttribute("aria-pressed") === "true"));
  tabs.forEach((tab, place) => (tab.onclick = () => choose(place)));
  element("zoom-in").onclick = KEYS["+"];
  element("zoom-out").onclick = KEYS["-"];
  element("zoom-reset").onclick = KEYS[0];
  element("critical").onchange = showCritical;
  showCritical();
  timeline.onblur = leave;
  timeline.onkeydown = (event) => {
    if (!KEYS[event.key] || event.ctrlKey || event.metaKey || event.altKey) return;
    event.preventDefault();
    KEYS[event.key](event);
  };
  for (const canvas of [timeline, memory]) {
    canvas.onwheel = wheel;
    canvas.onpointerdown = (event) => {
      canvas.setPointerCapture(event.pointerId);
      held.set(event.pointerId, across(event.clientX));
      pressedX = event.clientX;
      point(event);
    };
    canvas.onpointermove = (event) => (held.has(event.pointerId) ? drag(event) : point(event));
    canvas.onpointerup = canvas.onpointercancel = (event) => held.delete(event.pointerId);
    canvas.onpointerleave = (event) => event.pointerType === "mouse" && view.block === null && leave();
  }
}

addEventListener("scroll", () => view.step && (view.block === null ? leave() : redraw()), { passive: true });
addEventListener("resize", redraw);
matchMedia("(prefers-color-scheme: dark)").onchange = redraw;
