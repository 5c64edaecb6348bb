"""Small trainers, each in two variants, and the means to run them in processes of their own."""
