// The files that can be saved.

export default linked((link, el) => {
  const buttons = link.get("files").map((file) => {
    return [file.label, addPathLine(el, file, (path) => link.send({ label: file.label, path }))];
  });
  function draw() {
    for (const [label, button] of buttons) button.disabled = link.get("unready").includes(label);
  }
  link.on("change:unready", draw);
  draw();
});
