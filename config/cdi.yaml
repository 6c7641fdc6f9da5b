# Mounts the host's installation of clsteer into a container. Save this as /etc/cdi/clsteer.yaml,
# and pass `--device clsteer.local/shim=all` to Podman or Docker, along with the flags for the GPUs.
cdiVersion: "0.5.0"
kind: clsteer.local/shim
devices:
  - name: all
    containerEdits:
      mounts:
        - { hostPath: /usr/local/lib/clsteer, containerPath: /usr/local/lib/clsteer, options: [bind, ro] }
        - { hostPath: /usr/local/bin/clsteer, containerPath: /usr/local/bin/clsteer, options: [bind, ro] }
        - { hostPath: /etc/OpenCL/vendors/clsteer.icd, containerPath: /etc/OpenCL/vendors/clsteer.icd, options: [bind, ro] }
        - { hostPath: /etc/clsteer, containerPath: /etc/clsteer, options: [bind, ro] }
        - { hostPath: /run/lock/clsteer, containerPath: /run/lock/clsteer, options: [bind, rw] }
