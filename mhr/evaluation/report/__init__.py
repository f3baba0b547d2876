"""Tables, figures and one page from run folders. Needs no JAX. See docs/reports.md."""
