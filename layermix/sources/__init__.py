"""From files, frames and hub datasets to rows."""
