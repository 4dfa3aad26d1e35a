"""The FLOPs and bytes of operators, from their inputs. Live capture and traces share it."""
