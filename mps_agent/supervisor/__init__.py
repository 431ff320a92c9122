"""Every source shares this supervisor, which has pure decisions and a thin loop."""
