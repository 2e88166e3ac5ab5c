"""From raw files to a prepared folder: readers, cleaning, pretrained parts and the demo."""
