// The firmware of the PC that tests/support/bochs.py runs programs on. It maps the first gigabyte to itself, enables
// every vector register, and then stops in the debugger: once to be given a program, and again at each system call.
// There are no exception handlers, so any fault ends the run.
#define AT(label) (0xf0000 + label - rom)

  .code16
rom:
  // Page tables: two levels of one entry each, then 2 MB pages. The first of those is closed to the program.
  movl $0x2007, 0x1000
  movl $0x3007, 0x2000
  movl $0x83, 0x3000
  mov $0x200087, %eax
  mov $0x3008, %di
1:
  mov %eax, (%di)
  add $0x200000, %eax
  add $8, %di
  cmp $0x4000, %di
  jne 1b
  mov $0x1000, %eax
  mov %eax, %cr3

  mov $0x50620, %eax  // XSAVE, FSGSBASE, SSE and PAE
  mov %eax, %cr4
  mov $0xc0000080, %ecx  // EFER: long mode and SYSCALL
  mov $0x101, %eax
  xor %edx, %edx
  wrmsr
  lgdtl %cs:segments - rom
  mov $0x80000033, %eax  // paging, protection and the FPU
  mov %eax, %cr0
  ljmpl $8, $AT(long_mode)

  .code64
long_mode:
  lidt AT(no_handlers)
  mov $13, %eax  // XCR0: all the state that this CPU has
  xor %ecx, %ecx
  cpuid
  xor %ecx, %ecx
  xsetbv
  fninit
  mov $0xc0000081, %ecx  // STAR: segments for the kernel and for the program
  xor %eax, %eax
  mov $0x100008, %edx
  wrmsr
  inc %ecx  // LSTAR
  mov $AT(system_call), %eax
  xor %edx, %edx
  wrmsr

system_call:
  cmp $158, %eax  // arch_prctl(ARCH_SET_FS) is the one call that the debugger cannot serve
  jne 1f
  cmp $0x1002, %edi
  jne 1f
  wrfsbase %rsi
1:
  xchg %bx, %bx  // Bochs's breakpoint
  sysretq

segments:  // the table's unused first entry holds its size and address
  .word 15
  .long AT(segments)
  .word 0
  .quad 0x00209b0000000000
no_handlers:
  .fill 10

  .code16
  .org 0xfff0  // a CPU starts here
  ljmp $0xf000, $0
  .org 0x10000
