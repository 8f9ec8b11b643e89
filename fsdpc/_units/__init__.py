"""Units and models: the hooks that report events to the engine, and the marks in the graph."""
