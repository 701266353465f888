// Drawing on a canvas, in the page's colours.

export const FONT = "11px system-ui, sans-serif";
const DARK = matchMedia("screen and (prefers-color-scheme: dark)");
const colours = new Map();

export const isDark = () => DARK.matches;

export function theme(name) {
  const key = `${isDark()} ${name}`;
  if (!colours.has(key)) colours.set(key, getComputedStyle(document.body).getPropertyValue(`--${name}`));
  return colours.get(key);
}

// Calls back whenever what was drawn no longer fits the page.
export function onRestyle(listener) {
  addEventListener("resize", listener);
  for (const media of [DARK, matchMedia("print")]) media.addEventListener("change", listener);
}

// Clears the canvas.
export function surface(canvas) {
  const { clientWidth: width, clientHeight: height } = canvas, pen = canvas.getContext("2d");
  const pixels = { width: Math.round(width * devicePixelRatio), height: Math.round(height * devicePixelRatio) };
  if (canvas.width !== pixels.width || canvas.height !== pixels.height) Object.assign(canvas, pixels);
  pen.setTransform(devicePixelRatio, 0, 0, devicePixelRatio, 0, 0);
  pen.clearRect(0, 0, width, height);
  Object.assign(pen, { font: FONT, textBaseline: "middle", imageSmoothingEnabled: false });
  return {
    pen, width, height,
    label(text, x, y, textAlign, tone = "muted") {
      Object.assign(pen, { textAlign, fillStyle: theme(tone) }).fillText(text, x, y);
    },
    block(tone, ...box) {
      Object.assign(pen, { fillStyle: theme(tone) }).fillRect(...box);
    },
    // In both of the page's extremes, so that it shows on any cell.
    outline(...box) {
      Object.assign(pen, { strokeStyle: theme("card"), lineWidth: 3.5 }).strokeRect(...box);
      Object.assign(pen, { strokeStyle: theme("text"), lineWidth: 1.5 }).strokeRect(...box);
    },
  };
}

// One pixel a cell, stretched over the box. If the box has fewer pixels, no cell that stands out is lost.
export function paint(pen, box, levels, columns, { colour, weight }) {
  const rows = levels.length / columns, fitted = (cells, size) => Math.max(1, Math.min(cells, Math.floor(size * devicePixelRatio)));
  const width = fitted(columns, box.width), height = fitted(rows, box.height);
  const shown = width * height < levels.length ? pooled(levels, columns, width, height, weight) : levels;
  const image = new ImageData(width, height), pixels = new Uint32Array(image.data.buffer);
  for (let at = 0; at < pixels.length; at++) pixels[at] = colour(shown[at]);
  const small = new OffscreenCanvas(width, height);
  small.getContext("2d").putImageData(image, 0, 0);
  pen.drawImage(small, box.x, box.y, box.width, box.height);
}

function pooled(levels, columns, width, height, weight) {
  const rows = levels.length / columns, shown = new Float32Array(width * height).fill(NaN);
  const xs = Int32Array.from({ length: columns }, (_, column) => (column * width) / columns);
  for (let row = 0; row < rows; row++) {
    const start = Math.floor((row * height) / rows) * width;
    for (let column = 0; column < columns; column++) {
      const level = levels[row * columns + column], present = shown[start + xs[column]];
      if (Number.isNaN(present) || weight(level) > weight(present)) shown[start + xs[column]] = level;
    }
  }
  return shown;
}

// The index under an offset, or null.
export function indexAt(offset, size, count) {
  return offset >= 0 && offset < size ? Math.floor((offset / size) * count) : null;
}

// Indices far enough apart for their labels.
export function ticks(count, pixels, gap) {
  const every = 2 ** Math.max(0, Math.ceil(Math.log2((gap * count) / pixels)));
  return Array.from({ length: Math.ceil(count / every) }, (_, at) => at * every);
}
