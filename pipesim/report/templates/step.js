// One schedule's blocks, unpacked, and the questions that drawing asks of them.
// Times are ticks, from 0 to step.ticks. A row is one track of one rank.

async function unpack(json) {
  const step = JSON.parse(json);
  const deflated = Uint8Array.from(atob(step.packed), (letter) => letter.charCodeAt(0));
  const stream = new Blob([deflated]).stream().pipeThrough(new DecompressionStream("deflate"));
  const numbers = new Int32Array(await new Response(stream).arrayBuffer());
  const count = numbers.length / step.columns.length;
  step.columns.forEach((name, place) => {
    const column = (step[name] = numbers.subarray(place * count, (place + 1) * count));
    for (let block = 1; block < count; block++) column[block] += column[block - 1];
  });
  step.ranks = step.limits.length;
  step.digits = String(step.microbatch.reduce((a, b) => Math.max(a, b))).length;
  step.end = step.start.map((start, block) => start + step.length[block]);
  // Sends overlap, so a search by time needs the latest end so far in the row.
  step.reach = step.end.slice();
  for (let block = 1; block < count; block++) {
    if (step.row[block] === step.row[block - 1]) {
      step.reach[block] = Math.max(step.reach[block], step.reach[block - 1]);
    }
  }
  const [first, last] = blocksOfRow(step, 0, 0);
  step.meanPass = step.length.subarray(first, last).reduce((a, b) => a + b, 0) / (last - first);
  const peak = step.during.reduce((a, b) => Math.max(a, b)) * step.memoryPerLevel;
  step.topMemory = Math.max(peak, ...step.limits);
  return step;
}

// The first place from `low` up to `high` at which a rising column is at least `value`.
function bisect(column, value, low = 0, high = column.length) {
  while (low < high) {
    const middle = (low + high) >> 1;
    if (column[middle] < value) low = middle + 1;
    else high = middle;
  }
  return low;
}

const rankOf = (step, block) => Math.floor(step.row[block] / step.tracks.length);
const middleOf = (step, block) => step.start[block] + step.length[block] / 2;
const microbatchOf = (step, block) =>
  block !== null && step.hasMicrobatch[step.kind[block]] ? step.microbatch[block] : null;

function blocksOfRow(step, rank, track) {
  const row = rank * step.tracks.length + track;
  return [bisect(step.row, row), bisect(step.row, row + 1)];
}

// The pass under way at `tick`, or else the rank's next, or else its last.
function nearestPass(step, rank, tick) {
  const [low, high] = blocksOfRow(step, rank, 0);
  return Math.min(high - 1, bisect(step.reach, tick, low, high));
}

function blocksBetween(step, rank, track, from, to) {
  const [low, high] = blocksOfRow(step, rank, track);
  return [bisect(step.reach, from, low, high), bisect(step.start, to, low, high)];
}

function blockAt(step, rank, track, tick, slack) {
  for (const margin of [0, slack]) {
    const [first, last] = blocksBetween(step, rank, track, tick - margin, tick + margin);
    for (let block = last - 1; block >= first; block--) {
      if (step.end[block] >= tick - margin) return block;
    }
  }
  return null;
}

function memoryAt(step, rank, tick) {
  const [rowStart, started] = blocksBetween(step, rank, 0, 0, tick);
  if (started === rowStart) return step.idleMemory[rank];
  const block = started - 1;
  return (tick < step.end[block] ? step.during : step.after)[block] * step.memoryPerLevel;
}

function showSeconds(seconds, digits = 4, size = seconds) {
  const [unit, scale] = size >= 1 || !size ? ["s", 1] : size >= 1e-3 ? ["ms", 1e3] : ["µs", 1e6];
  return `${Number((seconds * scale).toPrecision(digits))} ${unit}`;
}

const memoryUnit = (step) => (step.limits[0] ? 2 ** 30 : 1);

function showMemory(step, amount) {
  const value = (amount / memoryUnit(step)).toFixed(1);
  return step.limits[0] ? `${value} GiB` : `${Number(value)} micro-batches`;
}

function describe(step, block) {
  const kind = step.kind[block];
  const rank = rankOf(step, block);
  const microbatch = microbatchOf(step, block) === null ? "" : `, micro-batch ${step.microbatch[block]}`;
  const [start, length] = [step.start[block], step.length[block]].map((ticks) => ticks * step.tickSeconds);
  return [
    step.titles[kind] + microbatch + (microbatch && step.pieces > 1 ? `, piece ${step.piece[block]}` : ""),
    `rank ${rank}, stage ${step.stage[block]}`,
    `${showSeconds(length)}, from ${showSeconds(start, 6)}`,
    step.during[block] && `rank holds ${showMemory(step, step.during[block] * step.memoryPerLevel)}`,
    step.critical[block] && "on the critical path",
  ].filter(Boolean).join("\n");
}
