// Drawing the two canvases. The work is one pass over the visible blocks, and then a few shapes
// a pixel, however many blocks there are.

const GUTTER = 50;
const AXIS = 22;
const MEMORY_HEIGHT = 190;
const LEAST_PASS_PIXELS = 2.5;
const PASSES_PER_SLICE = 16;
const NUMBERED_ROW = 15; // the least height at which a pass can show its micro-batch
const TALLEST_CANVAS = 16000; // in device pixels; browsers draw nothing on a much larger one
let INK, MUTED, GRID, GREY, ORANGE, themed;

function readTheme() {
  const [style, known] = [getComputedStyle(document.documentElement), {}];
  const theme = (name) => style.getPropertyValue(`--${name}`);
  [INK, MUTED, GRID, GREY, ORANGE] = ["ink", "muted", "grid", "grey", "orange"].map(theme);
  themed = (colour) => (known[colour] ??= theme(`for-${colour.slice(1)}`) || colour);
}

const numberWidth = (step) => 6.5 * step.digits + 2;

// Many ranks share a screen until the passes are wide enough for their numbers; then rows grow.
function rowHeight(step, passWidth) {
  const room = Math.floor(TALLEST_CANVAS / devicePixelRatio / step.ranks);
  const least = passWidth > numberWidth(step) ? Math.min(NUMBERED_ROW, room) : 0;
  return Math.max(5, least, Math.min(36, Math.floor(520 / step.ranks)));
}

function openCanvas(canvas, height, view) {
  readTheme();
  const [width, ratio] = [Math.max(canvas.clientWidth, 2 * GUTTER), window.devicePixelRatio];
  canvas.style.height = `${height + AXIS}px`;
  [canvas.width, canvas.height] = [width * ratio, (height + AXIS) * ratio];
  const pen = canvas.getContext("2d");
  pen.scale(ratio, ratio);
  pen.font = `11px ${getComputedStyle(canvas).fontFamily}`;
  pen.textBaseline = "middle";
  const perTick = (width - GUTTER) / (view.to - view.from);
  const x = (tick) => GUTTER + (Math.max(view.from, Math.min(view.to, tick)) - view.from) * perTick;
  return { pen, width, height, perTick, x };
}

function write(pen, text, x, y, align, colour = MUTED) {
  [pen.textAlign, pen.fillStyle] = [align, colour];
  pen.fillText(text, x, y);
}

function fill(pen, colour, ...rectangle) {
  pen.fillStyle = themed(colour);
  pen.fillRect(...rectangle);
}

// About `count` round values from `low` to `high`.
function roundValues(low, high, count) {
  const least = (high - low) / count;
  const power = 10 ** Math.floor(Math.log10(least));
  const stride = power * [1, 2, 5, 10].find((factor) => factor * power >= least);
  const first = Math.ceil(low / stride);
  return Array.from({ length: Math.floor(high / stride) - first + 1 }, (_, n) => (first + n) * stride);
}

function drawTimeAxis({ pen, width, height, x }, { step, from, to }) {
  fill(pen, GRID, GUTTER, height + 1, width, 1);
  for (const seconds of roundValues(from * step.tickSeconds, to * step.tickSeconds, width / 85)) {
    const [place, text] = [x(seconds / step.tickSeconds), showSeconds(seconds, 9, to * step.tickSeconds)];
    fill(pen, GREY, place, height + 1, 1, 4);
    write(pen, text, Math.min(place, width - pen.measureText(text).width / 2), height + 14, "center");
  }
}

function drawTimeline(canvas, view) {
  const { step, from, to } = view;
  const height = rowHeight(step, (step.meanPass * (canvas.clientWidth - GUTTER)) / (to - from));
  const sheet = openCanvas(canvas, height * step.ranks, view);
  const passes = step.limits.map((_, rank) => blocksBetween(step, rank, 0, from, to));
  const most = Math.max(...passes.map(([first, last]) => last - first));
  const isDense = most * LEAST_PASS_PIXELS > sheet.width - GUTTER;
  drawTimeAxis(sheet, view);
  for (let rank = 0; rank < step.ranks; rank++) {
    if (rank % Math.ceil(13 / height) === 0) write(sheet.pen, `rank ${rank}`, 0, (rank + 0.4) * height + 3, "left");
    step.tracks.forEach(([offset, share], track) => {
      const blocks = blocksBetween(step, rank, track, from, to);
      const band = [(rank + offset) * height + 2, share * height];
      if (track > 0) drawRuns(sheet, step, blocks, band, (block) => colourOf(step, block));
      else if (isDense) drawShares(sheet, view, blocks, band, most);
      else drawPasses(sheet, view, blocks, band);
      const rule = [band[0] - 1, Math.min(2.5, height / 5)];
      if (view.critical) drawRuns(sheet, step, blocks, rule, (block) => step.critical[block] && INK);
    });
  }
  return isDense;
}

const colourOf = (step, block) => step.colours[step.shade[block]][step.kind[block]];

function drawPasses({ pen, x }, { step, microbatch, block: selected }, [first, last], [top, height]) {
  for (let block = first; block < last; block++) {
    const [left, right] = [x(step.start[block]), x(step.end[block])];
    const [colour, isPass] = [colourOf(step, block), step.isPass[step.kind[block]]];
    const isFollowed = microbatch === null || (isPass && step.microbatch[block] === microbatch);
    pen.globalAlpha = isFollowed ? 1 : 0.3;
    fill(pen, colour, left, top, right - left - Math.min(1, (right - left) / 6), height);
    if (isPass && height >= 10 && right - left > numberWidth(step)) {
      write(pen, step.microbatch[block], (left + right - 1) / 2, top + height / 2 + 1, "center", step.inks[colour]);
    }
    if (block === selected) {
      [pen.globalAlpha, pen.strokeStyle, pen.lineWidth] = [1, INK, 2];
      pen.strokeRect(left + 1, top, Math.max(1, right - left - 3), height);
    }
  }
  pen.globalAlpha = 1;
}

// One rectangle for all the blocks that start within a pixel, as wide as they are together.
function drawRuns({ pen, x }, step, [first, last], [top, height], colourOrNone) {
  let [left, width, colour] = [-1, 0, null];
  for (let block = first; block < last; block++) {
    const next = colourOrNone(block);
    if (!next) continue;
    const start = x(step.start[block]);
    if (start - left >= 1) {
      if (colour) fill(pen, colour, left, top, width, height);
      [left, width, colour] = [start, 0, next];
    }
    width += x(step.end[block]) - start;
  }
  if (colour) fill(pen, colour, left, top, width, height);
}

// Passes too thin to see: stack the share of each slice of time that goes to each kind.
function drawShares({ pen, width, x }, { step }, [first, last], [top, height], passes) {
  const slice = Math.max(2, Math.min(6, Math.round((PASSES_PER_SLICE * width) / passes)));
  const [slices, kinds] = [Math.ceil((width - GUTTER) / slice) + 1, step.titles.length];
  const shares = new Float32Array(slices * kinds);
  for (let block = first; block < last; block++) {
    const left = (x(step.start[block]) - GUTTER) / slice;
    const right = (x(step.end[block]) - GUTTER) / slice;
    for (let place = Math.floor(left); place < right; place++) {
      shares[step.kind[block] * slices + place] += Math.min(right, place + 1) - Math.max(left, place);
    }
  }
  const floors = new Float32Array(slices).fill(top + height);
  for (let kind = 0; kind < kinds; kind++) {
    pen.fillStyle = themed(step.colours[0][kind]);
    for (let place = 0; place < slices; place++) {
      const rise = height * shares[kind * slices + place];
      if (rise) pen.fillRect(GUTTER + place * slice, (floors[place] -= rise), slice, rise);
    }
  }
}

function drawMemory(canvas, view) {
  const { step, rank: chosen } = view;
  const sheet = openCanvas(canvas, MEMORY_HEIGHT, view);
  const { pen, width, height } = sheet;
  const y = (amount) => height * (1 - amount / (1.12 * step.topMemory)) + 1;
  for (const value of roundValues(0, (1.05 * step.topMemory) / memoryUnit(step), 5)) {
    const label = `${Number(value.toPrecision(6))}${step.limits[0] ? " GiB" : ""}`;
    fill(pen, GRID, GUTTER, Math.round(y(value * memoryUnit(step))), width, 0.5);
    write(pen, label, 0, y(value * memoryUnit(step)), "left");
  }
  drawTimeAxis(sheet, view);
  for (let rank = 0; rank < step.ranks; rank++) {
    if (rank !== chosen) drawCurve(sheet, view, rank, y, GREY, 0.7);
  }
  drawCurve(sheet, view, chosen, y, ORANGE, 2);
  write(pen, `rank ${chosen}${step.limits[0] ? "" : ", micro-batches held"}`, GUTTER + 18, 8, "left", INK);
  fill(pen, ORANGE, GUTTER, 7, 13, 2);
  if (step.limits[chosen]) {
    const level = y(step.limits[chosen]);
    for (let left = GUTTER; left < width; left += 7) fill(pen, INK, left, level - 0.5, 4, 1);
    write(pen, `device limit, ${showMemory(step, step.limits[chosen])}`, width, level - 9, "right", INK);
  }
}

// Where several passes share two pixels, the line follows the highest of them.
function drawCurve({ pen, width, x }, { step, from, to }, rank, y, colour, thickness) {
  const [first, last] = blocksBetween(step, rank, 0, from, to);
  let level = y(memoryAt(step, rank, from));
  const stepTo = (place, levels) => {
    pen.lineTo(place, level);
    pen.lineTo(place, (level = y(levels * step.memoryPerLevel)));
  };
  pen.beginPath();
  pen.moveTo(GUTTER, level);
  for (let block = first; block < last; block++) {
    const left = x(step.start[block]);
    let peak = step.during[block];
    while (block + 1 < last && x(step.end[block + 1]) < left + 6) peak = Math.max(peak, step.during[++block]);
    stepTo(left, peak);
    const right = x(step.end[block]);
    if (block + 1 === last || x(step.start[block + 1]) > right + 2) stepTo(right, step.after[block]);
  }
  pen.lineTo(width, level);
  [pen.strokeStyle, pen.lineWidth] = [colour, thickness];
  pen.stroke();
}
