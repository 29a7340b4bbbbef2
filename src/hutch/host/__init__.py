"""What Hutch asks of the Linux host: settings, packages, programs, namespaces, cgroups and disks."""
