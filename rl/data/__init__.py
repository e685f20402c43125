"""Reading rows, holding tasks and drawing from mixtures."""
