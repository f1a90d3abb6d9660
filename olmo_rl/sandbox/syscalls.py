"""The system calls that a program may make, as seccomp filters. Any other fails with EPERM.

None of them makes a process, sends a signal, opens a socket, or changes a file by a way that Landlock does not see.
Loading a long filter takes as long as a short test. So the fork server loads it once, with the few calls that it needs
itself, and each child adds a short one that takes those away.
"""

import errno
import fcntl
import os
import socket
import termios
from typing import Any

_ALLOWED = """
    read write readv writev pread64 pwrite64 lseek close close_range dup dup2 dup3 pipe pipe2 ftruncate fsync fdatasync
    stat lstat fstat newfstatat statx access faccessat faccessat2 readlink readlinkat getdents getdents64
    getcwd chdir fchdir mkdir mkdirat rmdir unlink unlinkat rename renameat renameat2 umask
    mmap munmap mremap mprotect madvise brk
    futex set_robust_list rseq set_tid_address sched_yield sched_getaffinity exit exit_group restart_syscall
    rt_sigaction rt_sigprocmask rt_sigreturn sigaltstack alarm setitimer getitimer pause
    poll ppoll select pselect6 epoll_create1 epoll_ctl epoll_wait epoll_pwait
    recvfrom recvmsg sendto getsockname getsockopt shutdown
    nanosleep clock_nanosleep clock_gettime clock_getres gettimeofday time times getrusage getrlimit setrlimit
    getpid gettid getppid getuid geteuid getgid getegid getcpu getrandom uname sysinfo
"""
_SERVER_ONLY = ("kill", "wait4", "prctl", "landlock_restrict_self")
_CLONE_THREAD = 0x10000
_SOCKET_TYPE_MASK = 0xF
# Without F_SETOWN and FIOSETOWN, which have the kernel signal another process, and without locks, which are shared.
_FCNTL_COMMANDS = ("F_DUPFD", "F_DUPFD_CLOEXEC", "F_GETFD", "F_SETFD", "F_GETFL", "F_SETFL")
_IOCTL_REQUESTS = ("TCGETS", "TIOCGWINSZ", "FIONBIO", "FIONREAD", "FIOCLEX", "FIONCLEX")


def compile_filters() -> list[bytes]:
    """The server's BPF program and the child's, for this machine. Raises where there is no libseccomp."""
    import pyseccomp as seccomp

    child = seccomp.SyscallFilter(seccomp.ALLOW)
    for name in _SERVER_ONLY:
        child.add_rule(seccomp.ERRNO(errno.EPERM), name)
    child.add_rule(seccomp.ERRNO(errno.EPERM), "clone", seccomp.Arg(0, seccomp.MASKED_EQ, _CLONE_THREAD, 0))
    return [_export(_server_rules(seccomp)), _export(child)]


def _server_rules(seccomp: Any) -> Any:
    rules = seccomp.SyscallFilter(seccomp.ERRNO(errno.EPERM))
    for name in (*_ALLOWED.split(), *_SERVER_ONLY, "clone"):
        if seccomp.resolve_syscall(seccomp.Arch.NATIVE, name) >= 0:  # Arm lacks the older calls.
            rules.add_rule(seccomp.ALLOW, name)

    def allow_if(name: str, argument: int, value: int, mask: int = 0xFFFFFFFF) -> None:
        rules.add_rule(seccomp.ALLOW, name, seccomp.Arg(argument, seccomp.MASKED_EQ, mask, value))

    # A filter cannot read clone3's flags. Told that there is no such call, the C library uses clone.
    rules.add_rule(seccomp.ERRNO(errno.ENOSYS), "clone3")
    allow_if("prlimit64", 0, 0)  # Its own limits only.
    allow_if("socketpair", 1, socket.SOCK_STREAM, mask=_SOCKET_TYPE_MASK)  # For asyncio. It reaches only its other end.
    for command in _FCNTL_COMMANDS:
        allow_if("fcntl", 1, getattr(fcntl, command))
    for request in _IOCTL_REQUESTS:
        allow_if("ioctl", 1, getattr(termios, request))
    # Before Linux 6.2, Landlock lets O_TRUNC empty a file that may only be read.
    for name, flags_argument in (("open", 1), ("openat", 2)):
        allow_if(name, flags_argument, 0, mask=os.O_TRUNC)
        for mode in (os.O_WRONLY, os.O_RDWR):
            allow_if(name, flags_argument, mode, mask=os.O_ACCMODE)
    return rules


def _export(rules: Any) -> bytes:
    with open(os.memfd_create("filter"), "r+b", buffering=0) as file:
        rules.export_bpf(file)
        file.seek(0)
        return file.read()
