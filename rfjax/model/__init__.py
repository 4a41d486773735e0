"""What a learning problem is made of: teachers, features and losses."""
