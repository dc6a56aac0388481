"""`trainmark history`: when did each cell's speed change?"""
