"""The page's style sheet.

Text inherits its colour, and all else is translucent or carries its own text colour. So the page
suits a notebook's theme, light or dark, even where that differs from the system's.
"""

STYLE = """
.hyperinit { font: 13px/1.45 system-ui, sans-serif; font-variant-numeric: tabular-nums;
  --hi-rule: rgba(128,128,128,.28); --hi-wash: rgba(128,128,128,.12); padding: 4px 0 }
.hyperinit .hi-title { font-size: 15px; margin-bottom: 2px }
.hyperinit .hi-heading { font-weight: 600; margin: 18px 0 6px }
.hyperinit .hi-line { margin: 3px 0 }
.hyperinit .hi-faint, .hyperinit .hi-tick, .hyperinit .hi-gap { opacity: .68 }
.hyperinit .hi-name, .hyperinit .hi-recipe { font: 12px/19px ui-monospace, Menlo, monospace }

.hyperinit .hi-scroll { overflow-x: auto; margin: 10px 0 }
div.hyperinit table { border: 0; border-collapse: collapse; table-layout: auto; margin: 0;
  font: inherit; color: inherit }
div.hyperinit table tbody tr:nth-child(n) { background: none }
div.hyperinit table tbody tr:hover { background: var(--hi-wash) }
div.hyperinit table th, div.hyperinit table td { padding: 3px 8px; text-align: left;
  vertical-align: top; white-space: nowrap; border: 0; border-bottom: 1px solid var(--hi-rule) }
div.hyperinit table th { font-weight: 600; border-bottom-width: 2px }
div.hyperinit table tr > :first-child { padding-left: 0 }
div.hyperinit table .hi-recipe { white-space: normal; min-width: 16ch; overflow-wrap: anywhere }
div.hyperinit table .hi-number, .hyperinit .hi-number { text-align: right }

.hyperinit .hi-tag { font: 600 11px/17px system-ui, sans-serif; color: #1c1c1c; padding: 0 7px;
  display: inline-block; margin-right: 7px; border-radius: 9px; white-space: nowrap }
.hyperinit .hi-whole { background: #fcd34d }
.hyperinit .hi-unwritten { background: #fdba8c }
.hyperinit .hi-no-recipe { background: #c92a2a; color: #fff }

.hyperinit .hi-bars { display: grid; grid-template-columns: auto minmax(60px, 360px) auto;
  gap: 2px 10px; align-items: center; justify-content: start }
.hyperinit .hi-track { background: var(--hi-wash); border-radius: 3px; overflow: hidden }
.hyperinit .hi-track > div { height: 11px }

.hyperinit .hi-pictures { display: flex; flex-wrap: wrap; gap: 12px }
.hyperinit .hi-picture { border: 1px solid var(--hi-rule); border-radius: 6px; padding: 8px 12px;
  flex: 1 0 auto; min-width: 280px; max-width: 560px; box-sizing: border-box; overflow-x: auto }
.hyperinit .hi-grid { display: grid; gap: 2px; margin: 6px 0 4px; font-size: 11px;
  line-height: 15px; white-space: nowrap }
.hyperinit .hi-matrix { min-height: 150px }
.hyperinit .hi-vector { min-height: 56px }
.hyperinit .hi-block, .hyperinit .hi-gap { display: grid; place-items: center; padding: 0 4px }
.hyperinit .hi-block { color: #1c1c1c; border-radius: 2px }
.hyperinit .hi-tick { font-size: 10px; line-height: 12px; padding-right: 3px }
"""
