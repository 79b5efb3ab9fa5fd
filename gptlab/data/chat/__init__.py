"""From rows to turns, in any usual layout, and from turns to text by a chat template."""
