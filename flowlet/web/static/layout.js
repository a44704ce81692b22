// Places a directed acyclic graph in columns, with few crossings. An edge that skips a column gets a lane in it.

const SWEEPS = 6;
const LANE_HEIGHT = 0.4;

const mean = (values) => values.reduce((sum, value) => sum + value, 0) / values.length;

// `nodes` are {height}, each after those that feed it, and `edges` are {from, to}.
// Each node gains `column` and `y`, and each edge the `lanes` that it passes. Returns the size of the whole.
export function layOut(nodes, edges, gap) {
  assignColumns(nodes, edges);
  const links = edges.flatMap((edge) => {
    const length = edge.to.column - edge.from.column - 1;
    edge.lanes = Array.from({ length }, (_, index) => ({ column: edge.from.column + index + 1, height: LANE_HEIGHT }));
    const path = [edge.from, ...edge.lanes, edge.to];
    return path.slice(1).map((to, index) => ({ from: path[index], to }));
  });
  const all = [...nodes, ...edges.flatMap((edge) => edge.lanes)];
  const columns = Object.values(Object.groupBy(all, (node) => node.column));
  const inputs = Map.groupBy(links, (link) => link.to);
  const outputs = Map.groupBy(links, (link) => link.from);

  for (const column of columns) stack(column, () => 0, gap);
  for (let sweep = 0; sweep < SWEEPS; sweep++) {
    const forward = sweep % 2 === 1;
    for (const column of forward ? columns : columns.toReversed()) {
      const neighbours = (node) => (forward ? inputs : outputs).get(node)?.map((link) => (forward ? link.from : link.to));
      stack(column, (node) => mean((neighbours(node) ?? [node]).map(middle)), gap);
    }
  }
  const top = Math.min(...all.map((node) => node.y));
  for (const node of all) node.y -= top;
  return { columns: columns.length, height: Math.max(...all.map((node) => node.y + node.height)) };
}

export const middle = (node) => node.y + node.height / 2;

function assignColumns(nodes, edges) {
  for (const node of nodes) {
    node.column = Math.max(0, ...edges.filter((edge) => edge.to === node).map((edge) => edge.from.column + 1));
  }
  // Then each moves up to the first that it feeds, so that a side input stands beside its join.
  for (const node of nodes.toReversed()) {
    const fed = edges.filter((edge) => edge.from === node).map((edge) => edge.to.column);
    if (fed.length) node.column = Math.min(...fed) - 1;
  }
}

// Puts each node's middle as near to where it `wants` it as the others allow: those that collide move as a block.
function stack(column, wants, gap) {
  const wishes = new Map(column.map((node) => [node, wants(node)]));
  column.sort((a, b) => wishes.get(a) - wishes.get(b));
  const blocks = [];
  let offset = 0;
  for (const node of column) {
    node.y = offset;
    offset += node.height + gap;
    let block = { nodes: [node], shifts: [wishes.get(node) - middle(node)] };
    while (blocks.length && mean(blocks.at(-1).shifts) > mean(block.shifts)) {
      const above = blocks.pop();
      block = { nodes: [...above.nodes, ...block.nodes], shifts: [...above.shifts, ...block.shifts] };
    }
    blocks.push(block);
  }
  for (const { nodes, shifts } of blocks) for (const node of nodes) node.y += mean(shifts);
}
