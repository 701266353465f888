// Passes Prometheus' answers through Grafana's own packages, and prints what each panel would be handed.
// Run in the grafana rig. Input: {panels: {title: {panel, answers}}, annotation: {query, answer}}.
const Module = require("module");
const path = require("path");
const rig = Module.createRequire(path.resolve("package.json"));

const { window } = new (rig("jsdom").JSDOM)();
Object.assign(globalThis, { window, document: window.document, self: window });
globalThis.navigator ??= window.navigator;

// These two need a running Grafana, and nothing below calls them.
const load = Module._load;
Module._load = (name, ...rest) => (/^@grafana\/runtime$|AnnotationQueryEditor/.test(name) ? {} : load(name, ...rest));

const data = rig("@grafana/data");
const { lastValueFrom } = rig("rxjs");
const source = (name) => rig(path.join(path.dirname(rig.resolve("@grafana/prometheus")), name));
const { transformV2, sortSeriesByLabel } = source("result_transformer.cjs");
const { PrometheusAnnotationSupport } = source("annotations.cjs");

data.standardTransformersRegistry.setInit(() =>
  [...new Set(Object.values(data.standardTransformers))].map((each) => ({ ...each, transformation: async () => each })),
);

// Grafana's Go backend makes one such frame of each series.
function frames({ refId, legendFormat }, answer) {
  return answer.map(({ metric, value, values = [value] }) => {
    const name = legendFormat && data.renderLegendFormat(legendFormat, metric);
    const fields = [
      { name: "Time", type: "time", values: values.map(([seconds]) => seconds * 1000) },
      { name: "Value", type: "number", values: values.map(([, number]) => +number), labels: metric, config: { displayNameFromDS: name } },
    ];
    return data.createDataFrame({ refId, name, fields });
  });
}

async function shown({ panel, answers }) {
  const response = { data: panel.targets.flatMap((target, at) => frames(target, answers[at])) };
  const steps = panel.transformations ?? [];
  steps.forEach(({ id }) => data.standardTransformersRegistry.get(id)); // An unknown one would be skipped silently.
  let result = await lastValueFrom(data.transformDataFrame(steps, transformV2(response, panel, {}).data));
  if (panel.type === "heatmap" && result.length > 1) {
    // The heatmap panel is not published. It makes these two calls, the first only if every name is a number.
    if (result.every((frame) => /^\d+$/.test(frame.name))) result.sort(sortSeriesByLabel);
    result = [data.outerJoinDataFrames({ frames: result })];
  }
  return result.map((frame) => frame.fields.map((field) => [data.getFieldDisplayName(field, frame), field.values]));
}

(async () => {
  const { panels, annotation } = JSON.parse(require("fs").readFileSync(0, "utf8"));
  for (const title in panels) panels[title] = await shown(panels[title]);
  const events = PrometheusAnnotationSupport().processEvents(annotation.query, frames({}, annotation.answer));
  console.log(JSON.stringify({ panels, events: await lastValueFrom(events) }));
})();
