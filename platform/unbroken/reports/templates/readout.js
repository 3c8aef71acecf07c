// Shows each line's value at the step under the pointer. Users' text only ever becomes textContent.
const make = (tag, className, textContent) =>
  Object.assign(document.createElement(tag), { className, textContent });
const nearest = (steps, step) =>
  steps.reduce((best, s, i) => (Math.abs(s - step) < Math.abs(steps[best] - step) ? i : best), 0);

for (const plot of document.querySelectorAll(".plot[data-readout]")) {
  const { from, to, lines } = JSON.parse(plot.dataset.readout);
  const allSteps = lines.flatMap((line) => line.steps);
  const cursor = make("div", "cursor");
  const box = make("div", "readout");

  plot.onpointermove = plot.onpointerdown = (event) => {
    const { left, width } = plot.getBoundingClientRect();
    const step = allSteps[nearest(allSteps, from + ((event.clientX - left) / width) * (to - from))];
    const share = (step - from) / (to - from);
    box.replaceChildren(make("b", "", `step ${step.toLocaleString("en")}`));
    for (const { label, colour, steps, texts } of lines) {
      if (step < steps[0] || step > steps.at(-1)) continue;
      const i = nearest(steps, step);
      const place = steps[i] === step ? "" : ` at ${steps[i].toLocaleString("en")}`;
      const style = `key c${colour % 10} ${colour >= 10 ? "dashed" : ""}`;
      box.append(make("span", style, `${label}: ${texts[i]}${place}`));
    }
    cursor.style.left = `${100 * share}%`;
    box.style.inset = share < 0.5 ? "0 0 auto auto" : "0 auto auto 0";
    plot.append(cursor, box);
  };
  plot.onpointerleave = (event) => {
    if (event.pointerType === "touch") return; // a finger leaves as soon as it has tapped
    cursor.remove();
    box.remove();
  };
}
