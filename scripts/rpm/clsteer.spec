# The files come from the .deb, so that Cargo.toml has the only list of them.
Name: clsteer
Version: %{crate_version}
Release: 1
Summary: Give unmodified programs the right GPU, in OpenCL, HIP, CUDA and Vulkan
License: MIT OR Apache-2.0
Recommends: libOpenCL.so.1()(64bit), libdrm, hwdata
# No program links to the library.
AutoProv: no

# The files go in as they are: cargo has stripped them, so there is nothing for a debug package.
%global __os_install_post %{nil}
%global debug_package %{nil}
%global _build_id_links none

# Neither an upgrade nor a trigger undoes an administrator's `clsteer uninstall`.
%global is_installed [ -e /etc/clsteer/installation.toml ] || grep -qs ^/usr/lib/clsteer/ /etc/OpenCL/vendors/clsteer.icd

%description
clsteer registers as an OpenCL driver and steers the real ones: it gives devices a fixed order,
hides those that a rule matches, and repairs what an override made false. The same rules hold
in HIP, CUDA and Vulkan.

%install
dpkg-deb --extract %{_topdir}/clsteer.deb %{buildroot}
# Only Debian's zsh looks in vendor-completions.
mv %{buildroot}/usr/share/zsh/vendor-completions %{buildroot}/usr/share/zsh/site-functions

%post
# $1 is the number of versions that are there now.
if [ "$1" = 1 ] || %{is_installed}; then /usr/bin/clsteer install --unattended; fi

%transfiletriggerin -- /etc/OpenCL/vendors /etc/X11/xinit/xinitrc.d
# A driver's new file may come before ours, and X11 may be installed after us.
if %{is_installed}; then /usr/bin/clsteer install --unattended; fi

%preun
# An upgrade runs this after the new version's set-up, with $1 the number of versions that remain.
if [ "$1" = 0 ]; then /usr/bin/clsteer uninstall; fi

%files
/usr/bin/clsteer
/usr/lib/clsteer
/usr/lib/tmpfiles.d/clsteer.conf
/usr/share/doc/clsteer
/usr/share/man/man1/*
# Owning these directories has them removed with us where the shell is not installed.
/usr/share/bash-completion
/usr/share/fish
/usr/share/zsh
