"""What `mnorm.adapt` gains on trained networks at real sites, beside AdaBN and Tent."""
