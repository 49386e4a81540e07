"""From runs' folders to a paper's tables and figures."""
