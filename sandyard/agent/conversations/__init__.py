"""Conversations as lasting things: recorded turn by turn, then listed, shown, removed and rewound."""
