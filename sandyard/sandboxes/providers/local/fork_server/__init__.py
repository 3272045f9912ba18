"""The fork server, which starts `local` sandboxes by forking a warm template. `guest/template/` is its other half."""
