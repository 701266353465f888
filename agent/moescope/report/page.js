const map = document.getElementById("heatmap");
const { layers, counts } = JSON.parse(map.dataset.cells);
const index = (offset, size, cells) => Math.max(0, Math.min(cells - 1, Math.floor((offset / size) * cells)));

map.addEventListener("pointermove", (event) => {
  const row = index(event.offsetY, map.clientHeight, layers.length);
  const load = counts[row];
  const expert = index(event.offsetX, map.clientWidth, load.length);
  const mean = load.reduce((sum, routes) => sum + routes) / load.length;
  const times = mean ? `, ${(load[expert] / mean).toFixed(2)} times the mean` : "";
  document.getElementById("cell").textContent =
    `Layer ${layers[row]}, expert ${expert}: ${load[expert].toLocaleString("en")} routes${times}.`;
});
