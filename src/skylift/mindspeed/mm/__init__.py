"""MindSpeed-MM's training programs: their settings, and the layouts of their data."""
