"""Everything that touches a language model. No other package imports transformers."""
