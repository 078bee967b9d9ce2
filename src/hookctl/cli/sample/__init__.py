"""The `demo` command's five end-to-end checks, and the sample traffic for `demo --ui`."""
