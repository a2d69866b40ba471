// Checking the plan against a saved check.

export default linked((link, el) => {
  const line = { label: "Baseline", path: "ok.json", verb: "Check against it", hint: "Export saves a check as one" };
  addPathLine(el, line, (path) => link.send({ path }));
});
