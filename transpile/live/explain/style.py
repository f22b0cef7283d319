"""The style sheet of the page."""

STYLE = """
:root {
  color-scheme: light dark;
  --page: #f6f7f9; --panel: #fff; --line: #dde1e7; --ink: #1c2330; --soft: #5d6878; --arc: #9aa5b5;
  --good: #17703c; --good-fill: #e1f5e8; --bad: #b42318; --bad-fill: #fde9e7;
  --warn: #8a5300; --warn-fill: #fff1d2; --blue: #2458c5; --blue-fill: #e8effd;
  --mono: ui-monospace, SFMono-Regular, Menlo, Consolas, "DejaVu Sans Mono", monospace;
}
@media (prefers-color-scheme: dark) {
  :root {
    --page: #10141b; --panel: #191f29; --line: #2f3846; --ink: #e4e8ef; --soft: #99a4b5;
    --arc: #5d6878; --good: #6fd69a; --good-fill: #153222; --bad: #ff9a90; --bad-fill: #3b1b19;
    --warn: #f2c063; --warn-fill: #382b10; --blue: #8fb3ff; --blue-fill: #1b2947;
  }
}
* { box-sizing: border-box; }
body {
  margin: 0; background: var(--page); color: var(--ink); font: 14px/1.45 system-ui, sans-serif;
}
article { max-width: 1440px; margin: auto; padding: 28px 24px 48px; overflow-wrap: anywhere; }
article + article { border-top: 2px solid var(--line); }
h1 { margin: 0; font-size: 28px; }
h2 { margin: 30px 0 10px; font-size: 17px; }
h3 { margin: 0 0 8px; font-size: 14px; }
p { margin: 4px 0 0; }
code { display: block; font: 12.5px/1.5 var(--mono); }
p code { display: inline; font-size: 12px; }
h3 span, summary span, .place span, .lead span, .none { color: var(--soft); font-weight: 400; }
.brand { color: var(--blue); font: 600 12px var(--mono); }
.lead { margin-bottom: 18px; font-size: 16px; }
.card, table, .fragment, .diff {
  background: var(--panel); border: 1px solid var(--line); border-radius: 8px;
}
.cards { display: flex; flex-wrap: wrap; gap: 12px; }
.card { flex: 1 1 150px; padding: 12px 14px; }
.card.wide, .card.differed { flex: 2 1 300px; }
.card h3 { margin: 0; color: var(--soft); font-size: 12px; }
.card b { font-size: 20px; }
.card p { color: var(--soft); font-size: 12.5px; }
.figure b { color: var(--blue); }
.matched b { color: var(--good); }
.skipped b { color: var(--soft); font-weight: 400; }
.card.differed { background: var(--bad-fill); border-color: var(--bad); color: var(--bad); }
table { width: 100%; border-spacing: 0; }
th { padding: 8px 14px; color: var(--soft); font-size: 12px; text-align: left; }
td { padding: 9px 14px; vertical-align: top; }
tr + tr td { border-top: 1px solid var(--line); }
.breaks td:first-child { width: 48%; }
.breaks td:nth-child(2) { width: 16%; }
.breaks p { font-size: 13px; }
.arms td + td { width: 1%; text-align: right; vertical-align: middle; white-space: nowrap; }
.place { font-size: 12.5px; font-weight: 600; }
.badge {
  padding: 2px 9px; border-radius: 10px; font-size: 12px; font-weight: 600; white-space: nowrap;
}
.repaired, .captured { background: var(--good-fill); color: var(--good); }
.vanished { background: var(--blue-fill); color: var(--blue); }
.kept, .untaken { background: var(--warn-fill); color: var(--warn); }
.sides { display: grid; gap: 20px; align-items: start; }
.sides { grid-template-columns: repeat(2, minmax(0, 302px)) minmax(0, 1fr); }
.strip { display: flex; gap: 2px; height: 10px; margin-bottom: 12px; overflow: hidden; }
.strip i { min-width: 1px; border-radius: 3px; background: var(--arc); }
.after .strip i { background: var(--good); }
.fragment { margin-bottom: 8px; }
summary { padding: 6px 10px; cursor: pointer; font-size: 12.5px; font-weight: 600; }
.graph { display: block; width: 100%; max-width: 340px; font: 11px var(--mono); }
.graph path { fill: none; stroke: var(--arc); stroke-width: 1.2; }
.graph rect { fill: var(--page); stroke: var(--line); }
.graph text { fill: var(--ink); }
.graph .note { fill: var(--soft); font-size: 10px; text-anchor: end; }
.group rect { fill: var(--blue-fill); }
.join rect { fill: var(--good-fill); stroke: var(--good); }
.cut {
  margin-bottom: 8px; padding: 5px 10px; border: 1px dashed var(--bad); border-radius: 8px;
  background: var(--bad-fill); color: var(--bad); font-size: 12px;
}
.cut code { overflow: hidden; font-size: 11px; text-overflow: ellipsis; white-space: nowrap; }
.diff { margin-bottom: 12px; overflow: hidden; }
.diff .place { padding: 7px 12px; border-bottom: 1px solid var(--line); }
.same, .added, .removed, .gap {
  position: relative; min-height: 19px; padding: 0 8px 0 62px; font: 12px/19px var(--mono);
  white-space: pre-wrap;
}
.diff i {
  position: absolute; left: 0; width: 54px; color: var(--soft); font-style: normal;
  text-align: right;
}
.diff i::after { content: "  "; }
.added { background: var(--good-fill); }
.removed { background: var(--bad-fill); }
.added i::after { content: " +"; }
.removed i::after { content: " -"; }
.gap { color: var(--soft); }
@media (max-width: 1050px) {
  .sides { grid-template-columns: repeat(2, minmax(0, 1fr)); }
  .diffs { grid-column: 1 / -1; }
}
@media (max-width: 640px) {
  .sides { grid-template-columns: minmax(0, 1fr); gap: 0; }
  .breaks th { display: none; }
  .breaks tr td:nth-child(n) { display: block; width: auto; padding: 4px 14px; }
  .breaks tr td + td { border: 0; }
  .breaks tr td:last-child { padding-bottom: 10px; }
}
"""
