package main

import (
	"encoding/json"
	"fmt"
	"io"
	"slices"
	"text/tabwriter"
	"time"
)

type report struct {
	Machine     string   `json:"machine"`
	Callers     int      `json:"callers"`
	Rounds      int      `json:"rounds"`
	Seconds     float64  `json:"seconds_per_round"`
	Contestants []row    `json:"contestants"`
	Ratios      []ratio  `json:"ratios"`
	Figures     []figure `json:"figures"`
}

// spread sums up one value over the rounds.
type spread struct {
	Median float64 `json:"median"`
	Min    float64 `json:"min"`
	Max    float64 `json:"max"`
}

type row struct {
	Name      string             `json:"name"`
	PerSecond spread             `json:"per_second"`
	P50       spread             `json:"p50_ms"`
	P99       spread             `json:"p99_ms"`
	CPU       map[string]float64 `json:"cpu_us_per_operation"`
}

type ratio struct {
	Name  string `json:"name"`
	Value spread `json:"value"`
	// Target is 0 for a ratio that only explains another.
	Target float64 `json:"target"`
	AtMost bool    `json:"target_is_a_maximum"`
	Met    bool    `json:"met"`
}

type figure struct {
	Name  string  `json:"name"`
	Value float64 `json:"value"`
	Unit  string  `json:"unit"`
}

func spreadOf(rounds int, value func(round int) float64) spread {
	values := make([]float64, rounds)
	for i := range values {
		values[i] = value(i)
	}
	slices.Sort(values)
	return spread{Median: (values[(rounds-1)/2] + values[rounds/2]) / 2, Min: values[0], Max: values[rounds-1]}
}

func (s spread) format(decimals int) string {
	return fmt.Sprintf("%.*f (%.*f to %.*f)", decimals, s.Median, decimals, s.Min, decimals, s.Max)
}

func perSecond(s sample) float64 { return s.perSecond }

func milliseconds(d time.Duration) float64 { return float64(d) / float64(time.Millisecond) }

func medianLatency(s sample) float64 { return milliseconds(s.p50) }

func (c *contestant) spread(value func(sample) float64) spread {
	return spreadOf(len(c.samples), func(round int) float64 { return value(c.samples[round]) })
}

func (r *report) addContestant(c *contestant) {
	cpu := map[string]float64{}
	for part, name := range parts {
		cpu[name] = c.spread(func(s sample) float64 { return s.cpu[part] }).Median
	}
	r.Contestants = append(r.Contestants, row{
		Name:      c.name,
		PerSecond: c.spread(perSecond),
		P50:       c.spread(medianLatency),
		P99:       c.spread(func(s sample) float64 { return milliseconds(s.p99) }),
		CPU:       cpu,
	})
}

// compare divides round by round, so that a slow minute on the machine cancels out.
func compare(a, b *contestant, value func(sample) float64, target float64) ratio {
	return ratio{
		Name:   a.name + " / " + b.name,
		Value:  spreadOf(len(a.samples), func(round int) float64 { return value(a.samples[round]) / value(b.samples[round]) }),
		Target: target,
	}
}

// faster sets a least ratio of throughputs.
func (r *report) faster(a, b *contestant, target float64) {
	result := compare(a, b, perSecond, target)
	result.Met = result.Value.Median >= target
	r.Ratios = append(r.Ratios, result)
}

// noSlower sets a greatest ratio of median latencies.
func (r *report) noSlower(a, b *contestant, target float64) {
	result := compare(a, b, medianLatency, target)
	result.AtMost, result.Met = true, result.Value.Median <= target
	r.Ratios = append(r.Ratios, result)
}

func (r *report) addFigure(name string, value float64, unit string) {
	r.Figures = append(r.Figures, figure{Name: name, Value: value, Unit: unit})
}

func (r *report) print(w io.Writer, asJSON bool) error {
	if asJSON {
		encoder := json.NewEncoder(w)
		encoder.SetIndent("", "  ")
		return encoder.Encode(r)
	}
	t := tabwriter.NewWriter(w, 0, 0, 2, ' ', 0)
	fmt.Fprintf(t, "%s\n%d callers; medians of %d rounds of %g s, with the least and the greatest\n", r.Machine, r.Callers, r.Rounds, r.Seconds)
	fmt.Fprint(t, "\nCONTESTANT\tOPERATIONS/S\tP50 MS\tP99 MS\tCPU µS/OP: CALLERS\tSERVICE\tLEDGER\tDATABASE\n")
	for _, c := range r.Contestants {
		fmt.Fprintf(t, "%s\t%s\t%s\t%s", c.Name, c.PerSecond.format(0), c.P50.format(2), c.P99.format(1))
		for _, name := range parts {
			fmt.Fprintf(t, "\t%.0f", c.CPU[name])
		}
		fmt.Fprintln(t)
	}
	fmt.Fprint(t, "\nRATIO\tMEASURED\tTARGET\n")
	for _, ratio := range r.Ratios {
		bound, verdict := "at least", "missed"
		if ratio.AtMost {
			bound = "at most"
		}
		if ratio.Met {
			verdict = "met"
		}
		target := "none"
		if ratio.Target != 0 {
			target = fmt.Sprintf("%s %g: %s", bound, ratio.Target, verdict)
		}
		fmt.Fprintf(t, "%s\t%s\t%s\n", ratio.Name, ratio.Value.format(2), target)
	}
	fmt.Fprintln(t)
	for _, f := range r.Figures {
		fmt.Fprintf(t, "%s\t%.1f %s\n", f.Name, f.Value, f.Unit)
	}
	return t.Flush()
}
