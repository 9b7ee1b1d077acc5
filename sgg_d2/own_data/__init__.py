"""`sgg-d2 train --train FILE`: fine-tune the default model on a user's labels."""
