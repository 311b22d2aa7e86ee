"""The trainers. Nothing outside this folder imports one."""
