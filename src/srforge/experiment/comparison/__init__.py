"""Methods side by side: `srforge test` and `srforge sweep`."""
