// The canvases. Each drawing returns a function from a point on it to what lies there.

const STOPS = [[22, 38, 74], [35, 84, 134], [58, 135, 160], [150, 178, 150], [240, 196, 92], [228, 112, 52], [196, 36, 56]];
const OCTAVES = 3; // The scale runs from an eighth of an even share to eight times it.
const PALETTE = Array.from({ length: 256 }, (_, step) => {
  const at = (step / 256) * (STOPS.length - 1), low = Math.floor(at);
  return [...STOPS[low].map((part, i) => part + (STOPS[low + 1][i] - part) * (at - low)), 255];
});
const UNUSED = [0, 0, 0, 255], UNKNOWN = [128, 128, 128, 40];
export const HISTORY_SECONDS = 120;

const theme = (name) => getComputedStyle(document.body).getPropertyValue(`--${name}`);

function colour(load) {
  if (load == null) return UNKNOWN;
  if (load === 0) return UNUSED;
  return PALETTE[Math.max(0, Math.min(255, Math.round((Math.log2(load) / OCTAVES + 1) * 128)))];
}

function surface(canvas) {
  const { clientWidth: width, clientHeight: height } = canvas;
  Object.assign(canvas, { width: width * devicePixelRatio, height: height * devicePixelRatio });
  const pen = canvas.getContext("2d");
  pen.scale(devicePixelRatio, devicePixelRatio);
  Object.assign(pen, { font: "11px system-ui, sans-serif", textBaseline: "middle", imageSmoothingEnabled: false });
  const label = (text, x, y, textAlign, tone = "muted") => {
    Object.assign(pen, { textAlign, fillStyle: theme(tone) }).fillText(text, x, y);
  };
  return { pen, width, height, label };
}

// One pixel a cell, stretched: the cost hardly depends on the number of cells.
function cells(pen, box, columns, rows, loadAt) {
  const image = new ImageData(columns, rows);
  for (let row = 0; row < rows; row++)
    for (let column = 0; column < columns; column++) image.data.set(colour(loadAt(row, column)), 4 * (row * columns + column));
  const small = new OffscreenCanvas(columns, rows);
  small.getContext("2d").putImageData(image, 0, 0);
  pen.drawImage(small, box.x, box.y, box.width, box.height);
  return (x, y) => {
    const column = Math.floor(((x - box.x) / box.width) * columns), row = Math.floor(((y - box.y) / box.height) * rows);
    return row >= 0 && row < rows ? { row, column: column >= 0 && column < columns ? column : null } : null;
  };
}

// Indices far enough apart for their labels.
function ticks(count, pixels, gap) {
  const every = 2 ** Math.max(0, Math.ceil(Math.log2((gap * count) / pixels)));
  return Array.from({ length: Math.ceil(count / every) }, (_, at) => at * every);
}

export function drawHeatmap(canvas, { layers, counts }, elbi, tones, chosen) {
  const experts = counts[0].length, rowHeight = Math.max(5, Math.min(40, Math.floor(500 / layers.length)));
  canvas.style.height = `${rowHeight * layers.length + 20}px`;
  const { pen, width, label } = surface(canvas);
  const box = { x: 38, y: 1, width: width - 38 - 74, height: rowHeight * layers.length };
  const even = counts.map((row) => row.reduce((sum, routes) => sum + routes, 0) / experts);
  const locate = cells(pen, box, experts, layers.length, (row, at) => (even[row] ? counts[row][at] / even[row] : null));
  const top = (row) => box.y + row * rowHeight, below = box.y + box.height + 11, zero = width - 40;
  for (const row of ticks(layers.length, box.height, 14)) label(layers[row], box.x - 10, top(row + 0.5), "right");
  for (const at of ticks(experts, box.width, 30)) label(at, box.x + ((at + 0.5) / experts) * box.width, below, "center");
  label("layer", 0, below, "left");
  label("ELBI", zero + 4, below, "center");
  pen.fillStyle = theme("line");
  pen.fillRect(zero, box.y, 1, box.height);
  layers.forEach((layer, row) => {
    pen.fillStyle = theme(tones.get(layer) ?? "muted");
    if (tones.has(layer)) pen.fillRect(box.x - 7, top(row), 4, rowHeight);
    const bar = Math.min(rowHeight - 2, 8);
    if (elbi[row] != null) pen.fillRect(zero, top(row + 0.5) - bar / 2, 40 * Math.max(elbi[row], -0.7), bar);
  });
  if (layers.includes(chosen)) {
    Object.assign(pen, { strokeStyle: theme("text"), lineWidth: 2 });
    pen.strokeRect(box.x, top(layers.indexOf(chosen)), box.width, rowHeight);
  }
  return (x, y) => {
    const cell = locate(x, y);
    return cell && { ...cell, even: even[cell.row] };
  };
}

export function drawLegend(canvas) {
  const { pen, width, label } = surface(canvas);
  const box = { x: 130, y: 8, width: Math.min(240, width - 150), height: 9 };
  cells(pen, { ...box, x: 38, width: 14 }, 1, 1, () => 0);
  label("no routes", 57, 13, "left");
  cells(pen, box, 96, 1, (_, at) => 2 ** (OCTAVES * (at / 48 - 1)));
  ["⅛", "even", "8×"].forEach((text, at) => label(text, box.x + (at * box.width) / 2, 27, "center"));
  label("an expert's routes against an even share", box.x + box.width + 16, 13, "left");
}

// The page's history grows until it spans HISTORY_SECONDS.
const span = (ages) => Math.min(HISTORY_SECONDS, Math.max(20, ages[0] ?? 0));

function nearest(ages, age) {
  const gaps = ages.map((own) => Math.abs(own - age)), least = Math.min(...gaps);
  return least < 1.5 ? gaps.indexOf(least) : -1;
}

export function drawTimeline(canvas, { ages, shares }, experts) {
  const { pen, width, height, label } = surface(canvas);
  const box = { x: 30, y: 4, width: width - 30, height: height - 22 }, seconds = Math.ceil(span(ages));
  const points = Array.from({ length: seconds }, (_, column) => nearest(ages, seconds - 1 - column));
  const share = (expert, column) => shares[points[column]]?.[expert] ?? null;
  const locate = cells(pen, box, seconds, experts, (expert, column) => {
    const value = share(expert, column);
    return value == null ? null : value * experts;
  });
  for (const at of ticks(experts, box.height, 24)) label(at, box.x - 5, box.y + ((at + 0.5) / experts) * box.height, "right");
  label(`${seconds} s ago`, box.x, height - 7, "left");
  label("now", width, height - 7, "right");
  return (x, y) => {
    const cell = locate(x, y);
    return cell?.column == null ? null : { expert: cell.row, age: seconds - 1 - cell.column, share: share(cell.row, cell.column) };
  };
}

// `least` is the narrowest range shown, so that noise does not look like an event.
export function drawTrend(canvas, ages, values, format, { least, floor = -Infinity }) {
  const { pen, width, height, label } = surface(canvas);
  const seen = values.filter((value) => value != null);
  if (!seen.length) {
    label("not known", width / 2, height / 2, "center");
    return () => null;
  }
  const [min, max] = [Math.min(...seen), Math.max(...seen)], range = Math.max(least, 1.15 * (max - min));
  const low = Math.max(floor, (min + max - range) / 2), left = 42, bottom = height - 18, seconds = span(ages);
  const x = (age) => width - 3 - (age / seconds) * (width - 3 - left);
  const y = (value) => bottom - ((value - low) / range) * (bottom - 7);
  for (const level of [low, low + range]) {
    label(format(level), left - 5, y(level), "right");
    pen.fillStyle = theme("line");
    pen.fillRect(left, y(level), width, 1);
  }
  label(`${Math.round(seconds)} s ago`, left, height - 6, "left");
  label("now", width, height - 6, "right");
  Object.assign(pen, { strokeStyle: theme("accent"), lineWidth: 2, lineJoin: "round", lineCap: "round" });
  values.forEach((value, at) => {
    if (value == null || ages[at] > seconds) return;
    if (values[at - 1] == null) pen.moveTo(x(ages[at]), y(value));
    pen.lineTo(x(ages[at]), y(value));
  });
  pen.stroke();
  return (pointX) => {
    const at = nearest(ages, ((width - 3 - pointX) / (width - 3 - left)) * seconds);
    return at < 0 ? null : { age: ages[at], value: values[at] };
  };
}
