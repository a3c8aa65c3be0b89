! Keeps every kind of variable through a change, beside the binding of MPI that BINDING chooses.
! With an argument, it does something wrong.
program bindings
#if BINDING == 1
  use mpi_f08
#elif BINDING == 2
  use mpi
#endif
  use dpm
  implicit none
#if BINDING == 3
  include 'mpif.h'
#endif
#if BINDING == 1
  type(MPI_Comm) :: comm, copy
  type(MPI_Request) :: requests(1)
  integer(8) :: step
#else
  integer :: comm, copy, requests(1), step
#endif
  integer, parameter :: n = 10
  integer :: rank, ranks, error, first, last, i, j, count, total
  integer(1) :: tiny
  integer(2) :: short(2, 2)
  real :: single
  complex(8) :: wave(3)
  logical :: flag
  character(5) :: word
  character(20) :: fault
  integer(8), allocatable :: grid(:, :)
  real(8) :: beads(2, n)
  integer :: nodes(n + 1), starts(n + 1), owned
  integer(8) :: charges(2, n + 1)
  real :: bonds(3 * n)

  call dpm_start()
  call get_command_argument(1, fault)
  do while (dpm_enter(comm))
    call MPI_Comm_rank(comm, rank, error)
    call MPI_Comm_size(comm, ranks, error)
    if (fault == 'world') call MPI_Barrier(MPI_COMM_WORLD, error)
    if (fault == 'header' .and. rank == 0) call write_line('rewind', 0)
    call MPI_Comm_dup(comm, copy, error)
    first = n * rank / ranks + 1
    last = n * (rank + 1) / ranks
    allocate (grid(3, first - 1:last + 1))
    grid = reshape([((100 * j + i, i=1, 3), j=first - 1, last + 1)], shape(grid))
    count = last - first + 1
    beads(:, :count) = reshape([(j, 0, j=first, last)], [2, count])
    owned = count
    nodes(:owned + 1) = [(n + 1 - j, j=first, last), 1] ! the last is a ghost
    charges(:, :owned + 1) = spread(nodes(:owned + 1), 1, 2)
    starts(1) = 1
    do j = 1, owned
      starts(j + 1) = starts(j) + mod(nodes(j), 3)
      bonds(starts(j):starts(j + 1) - 1) = nodes(j)
    end do
    tiny = 0; short = 0; single = 0; wave = 0; flag = .false.; word = 'first'
    do
      call dpm_keep('tiny', tiny)
      call dpm_keep('short', short)
      call dpm_keep('single', single)
      call dpm_keep('wave', wave)
      call dpm_keep('flag', flag)
      call dpm_keep('word', word)
      if (fault == 'section') call dpm_keep('row', grid(1, :))
      if (fault == 'rank') call dpm_keep_array('flat', grid, [n], [first])
      call dpm_keep_array('grid', grid, [3_8, int(n, 8)], [1, first], [0, 1])
      count = dpm_count_rows('beads', count)
      call dpm_keep_rows('beads', beads(:, :count))
      call dpm_keep_items('charges', charges, nodes(:owned + 1), owned)
      call dpm_keep_items('bonds', bonds, nodes(:owned), offsets=starts)
      if (.not. dpm_step(step, 7)) exit
      tiny = tiny + 1_1; short = short + 2_2; single = single + 0.5; wave = wave + (0, 1)
      flag = .not. flag; word = word(2:) // word(:1)
      grid = grid + 1000
      charges(:, :owned + 1) = charges(:, :owned + 1) + 100
      bonds(:starts(owned + 1) - 1) = bonds(:starts(owned + 1) - 1) + 1
      call MPI_Ibarrier(copy, requests(1), error)
      if (fault /= 'pending') call MPI_Waitall(1, requests, MPI_STATUSES_IGNORE, error)
      if (fault /= '' .and. rank == 0) call write_line('append', int(step))
      beads(2, :count) = beads(2, :count) + beads(1, :count)
    end do
    if (dpm_done()) then
      if (any(grid /= reshape([((7000 + 100 * j + i, i=1, 3), j=first - 1, last + 1)], shape(grid)))) &
        error stop 'WRONG'
      if (any(charges(2, :owned + 1) /= nodes(:owned + 1) + 700)) error stop 'WRONG'
      do j = 1, owned
        if (any(nint(bonds(starts(j):starts(j + 1) - 1)) /= nodes(j) + 7)) error stop 'WRONG'
      end do
      i = nint(sum(beads(2, :count)))
      call MPI_Reduce(i, total, 1, MPI_INTEGER, MPI_SUM, 0, comm, error)
      if (rank == 0) print '(i0, 1x, i0, 2f4.1, l2, 1x, a, 2(1x, i0))', &
        tiny, sum(short), single, aimag(wave(3)), flag, word, total, ranks
    end if
    deallocate (grid)
    call MPI_Comm_free(copy, error)
  end do
  call dpm_finish()
  if (rank == 0) print '(a)', 'the end'
contains
  subroutine write_line(position, number)
    character(*), intent(in) :: position
    integer, intent(in) :: number
    open (10, file='lines.txt', position=position)
    write (10, *) number
    close (10)
  end subroutine
end program
