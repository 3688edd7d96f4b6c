"""Terminal, JSON, GitHub and HTML reports, and scripts that reproduce a failure."""
