"""From rows to turns, in any usual layout, and from turns to text by a chat template.

`layouts` reads a table's examples. It finds their fields with `layout_detection`, reads each row with
`row_contents`, and refuses what `doubts` finds left out. `tokenizer` holds the `template` that renders them.
"""
