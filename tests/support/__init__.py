"""What the tests share: servers, processes and a clock."""
