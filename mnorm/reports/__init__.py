"""From run folders to tables and figures: records → selection → tables → cells → sheets and figures → render."""
