// Runs transformations on one table with a given copy of @grafana/data, and prints each field's name, type and values.
// Run in the grafana rig, with the package's name as the argument. Input: {steps, table: {column: values}}.
const rig = require("module").createRequire(require("path").resolve("package.json"));

const { window } = new (rig("jsdom").JSDOM)();
Object.assign(globalThis, { window, document: window.document, self: window });
globalThis.navigator ??= window.navigator;

const data = rig(process.argv[2]);
data.standardTransformersRegistry.setInit(() =>
  [...new Set(Object.values(data.standardTransformers))].map((each) => ({ ...each, transformation: each })),
);

const { steps, table } = JSON.parse(require("fs").readFileSync(0, "utf8"));
const fields = Object.entries(table).map(([name, values]) => ({ name, values, type: typeof values[0] }));
data.transformDataFrame(steps, [data.createDataFrame({ fields })]).subscribe(([frame]) => {
  console.log(JSON.stringify(frame.fields.map(({ name, type, values }) => [name, type, values])));
});
