"""Files in and out: CSV, stored profiles and Chrome traces."""
