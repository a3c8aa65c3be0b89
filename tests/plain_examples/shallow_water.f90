! A mound of water collapses in a periodic basin, by the Lax-Friedrichs scheme. Each rank has a strip.
!
! shallow_water POINTS STEPS writes the time and the depths to shallow_water.bin.
program shallow_water
  use mpi_f08
  implicit none
  real(8), parameter :: g = 9.81d0
  real(8), allocatable :: q(:, :, :)  ! the depth and the two momenta, with ghosts round the strip
  real(8) :: time
  type(MPI_Comm) :: comm
  integer :: n, steps, step, rank, ranks, first, rows

  call MPI_Init()
  n = argument(1, 256)
  steps = argument(2, 20000)
  comm = MPI_COMM_WORLD
  call set_up()
  do step = 0, steps - 1
    call exchange_ghosts()
    call advance(time_step())
  end do
  call write_depths()
  deallocate (q)
  call MPI_Finalize()

contains

  integer function argument(place, default)
    integer, intent(in) :: place, default
    character(20) :: text
    argument = default
    call get_command_argument(place, text)
    if (text /= '') read (text, *) argument
  end function

  subroutine set_up()
    integer :: i, j
    call MPI_Comm_rank(comm, rank)
    call MPI_Comm_size(comm, ranks)
    first = n * rank / ranks + 1
    rows = n * (rank + 1) / ranks + 1 - first
    allocate (q(3, 0:n + 1, 0:rows + 1), source=0d0)
    do concurrent(i=1:n, j=1:rows)
      q(1, i, j) = 1 + 1 / (1 + ((3d0 * i / n - 1)**2 + (2d0 * (first + j - 1) / n - 1)**2) * 20)
    end do
    time = 0
  end subroutine

  subroutine exchange_ghosts()
    integer :: below, above, count
    below = modulo(rank - 1, ranks)
    above = modulo(rank + 1, ranks)
    count = size(q(:, :, 0))
    q(:, 0, :) = q(:, n, :)
    q(:, n + 1, :) = q(:, 1, :)
    call MPI_Sendrecv(q(:, :, 1), count, MPI_REAL8, below, 0, q(:, :, rows + 1), count, MPI_REAL8, &
                      above, 0, comm, MPI_STATUS_IGNORE)
    call MPI_Sendrecv(q(:, :, rows), count, MPI_REAL8, above, 0, q(:, :, 0), count, MPI_REAL8, &
                      below, 0, comm, MPI_STATUS_IGNORE)
  end subroutine

  ! A cell is 1 wide, and the fastest wave may cross a part of it.
  real(8) function time_step()
    real(8) :: fastest
    fastest = maxval(sqrt(g * q(1, :, :)) + (abs(q(2, :, :)) + abs(q(3, :, :))) / q(1, :, :))
    call MPI_Allreduce(MPI_IN_PLACE, fastest, 1, MPI_REAL8, MPI_MAX, comm)
    time_step = 0.4d0 / fastest
  end function

  ! Along the direction of that momentum.
  pure function flux(cell, along)
    real(8), intent(in) :: cell(3)
    integer, intent(in) :: along
    real(8) :: flux(3)
    flux = cell * cell(along) / cell(1)
    flux(along) = flux(along) + g * cell(1)**2 / 2
  end function

  subroutine advance(dt)
    real(8), intent(in) :: dt
    real(8), allocatable :: next(:, :, :)
    integer :: i, j
    allocate (next, source=q)
    do j = 1, rows
      do i = 1, n
        next(:, i, j) = (q(:, i - 1, j) + q(:, i + 1, j) + q(:, i, j - 1) + q(:, i, j + 1)) / 4 &
                        - dt / 2 * (flux(q(:, i + 1, j), 2) - flux(q(:, i - 1, j), 2)) &
                        - dt / 2 * (flux(q(:, i, j + 1), 3) - flux(q(:, i, j - 1), 3))
      end do
    end do
    call move_alloc(next, q)
    time = time + dt
  end subroutine

  subroutine write_depths()
    real(8), allocatable :: own(:, :), whole(:, :)
    integer :: unit
    allocate (own(n, n), whole(n, n), source=0d0)
    own(:, first:first + rows - 1) = q(1, 1:n, 1:rows)
    call MPI_Reduce(own, whole, n * n, MPI_REAL8, MPI_SUM, 0, comm)
    if (rank > 0) return
    open (newunit=unit, file='shallow_water.bin', access='stream', status='replace')
    write (unit) time, whole
    close (unit)
  end subroutine

end program
