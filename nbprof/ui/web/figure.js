// One chart in a notebook that was exported to HTML. See charts/unattended.py.

import { embedded } from "./embedded.js";

export async function drawEmbedded(name) {
  const [plotly, figure] = await Promise.all([embedded.plotly(), embedded.json(`${name}-figure`)]);
  const config = { responsive: true, displayModeBar: false, typesetMath: false };
  plotly.newPlot(document.getElementById(name), { ...figure, config });
}
