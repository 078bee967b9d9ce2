"""Headers in the text format that `hookctl verify --headers` reads."""


def format_headers(headers, line_ending="\n"):
    return "".join(f"{name}: {value}{line_ending}" for name, value in headers.items())
