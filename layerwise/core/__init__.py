"""What every part uses: errors, units, random streams, and dataclasses as JSON."""
