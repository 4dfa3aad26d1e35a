"""What the rows say of modules: their structure, names, shapes and sizes."""
