// Stars attract each other, and those that fly too far are dropped. Each rank moves some of them.
//
// particles STARS STEPS writes those that are left to particles.txt.
#include <mpi.h>

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <fstream>
#include <string>
#include <vector>

struct Star {
    double x, y, vx, vy;
};
constexpr int fields = sizeof(Star) / sizeof(double);

static std::vector<Star> first_stars(MPI_Comm comm, long count)
{
    int rank, size;
    MPI_Comm_rank(comm, &rank);
    MPI_Comm_size(comm, &size);
    std::vector<Star> stars;
    for (long i = count * rank / size; i < count * (rank + 1) / size; i++) {
        double radius = std::sqrt((i + 0.5) / count), angle = 2.4 * i, speed = 0.9 * (1 + i % 3);
        double x = radius * std::cos(angle), y = radius * std::sin(angle);
        stars.push_back({x, y, -speed * y, speed * x});
    }
    return stars;
}

static std::vector<Star> gather_all(MPI_Comm comm, const std::vector<Star> &own)
{
    int size, count = static_cast<int>(own.size()) * fields;
    MPI_Comm_size(comm, &size);
    std::vector<int> counts(size), starts(size + 1);
    MPI_Allgather(&count, 1, MPI_INT, counts.data(), 1, MPI_INT, comm);
    for (int rank = 0; rank < size; rank++)
        starts[rank + 1] = starts[rank] + counts[rank];
    std::vector<Star> all(starts[size] / fields);
    MPI_Allgatherv(own.data(), count, MPI_DOUBLE, all.data(), counts.data(), starts.data(),
                   MPI_DOUBLE, comm);
    return all;
}

static void advance(std::vector<Star> &own, const std::vector<Star> &all, double mass, double dt)
{
    for (Star &star : own) {
        for (const Star &other : all) {
            double x = other.x - star.x, y = other.y - star.y, square = x * x + y * y + 0.01;
            double pull = mass * dt / (square * std::sqrt(square));
            star.vx += pull * x;
            star.vy += pull * y;
        }
        star.x += dt * star.vx;
        star.y += dt * star.vy;
    }
    auto is_far = [](const Star &star) { return std::hypot(star.x, star.y) > 2; };
    own.erase(std::remove_if(own.begin(), own.end(), is_far), own.end());
}

static void write_stars(MPI_Comm comm, const std::vector<Star> &own, double time)
{
    int rank;
    MPI_Comm_rank(comm, &rank);
    std::vector<Star> all = gather_all(comm, own);
    if (rank > 0)
        return;
    std::ofstream file("particles.txt");
    file.precision(17);
    file << all.size() << " stars at time " << time << '\n';
    for (const Star &star : all)
        file << star.x << ' ' << star.y << '\n';
}

int main(int argc, char **argv)
{
    MPI_Init(&argc, &argv);
    long count = argc > 1 ? std::stol(argv[1]) : 1000, steps = argc > 2 ? std::stol(argv[2]) : 5000;
    MPI_Comm comm = MPI_COMM_WORLD;
    std::vector<Star> stars = first_stars(comm, count);
    double time = 0;
    for (int64_t step = 0; step < steps; step++) {
        double dt = 0.002 / (1 + time);
        advance(stars, gather_all(comm, stars), 1.0 / count, dt);
        time += dt;
    }
    write_stars(comm, stars, time);
    MPI_Finalize();
    return 0;
}
